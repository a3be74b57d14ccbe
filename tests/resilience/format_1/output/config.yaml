# The resolved settings of an mpt run.
output: output
model: {path: model}
data: {train: prompts.txt}
reward: {function: "tests.tiny:vowel_share"}
rollout: {prompts_per_step: 2, samples_per_prompt: 2, max_new_tokens: 4, save: false}
algorithm: {kl_target: 0.5, kl_horizon: 20, reward_scale: running}
optim: {lr: 0.01}
train: {steps: 2, precision: fp32}
