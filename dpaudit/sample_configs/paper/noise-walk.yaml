# Adversarial loss and weight norm against √T·σ_n, reached by different mixes of steps and noise.
# dpaudit sweep sample_configs/paper/noise-walk.yaml --report noise-walk.html
grid:
  sigma: [2, 4, 8]
  steps: [70, 280, 1120]
seeds: 3
seed: 0
audits: attack
radius: 0.02
attack_rows: 900
