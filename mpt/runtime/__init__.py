"""The machine and the processes: devices, signals and the watchdog."""
