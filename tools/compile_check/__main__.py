import sys

from tools.compile_check.compiler import main

if __name__ == "__main__":
    sys.exit(main())
