# Clean and adversarial loss against the noise, for each cell of the synthetic data.
# dpaudit sweep sample_configs/paper/noise.yaml --report noise.html
grid:
  sigma: [0.5, 1, 2, 4, 8]
seeds: 5
seed: 0
audits: [attack, fnr]
radius: 0.02
attack_rows: 900
