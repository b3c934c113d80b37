# A border of zeros or of noise around each digit, clean and under attack.
# dpaudit sweep sample_configs/paper/padding-mnist.yaml [--data FOLDER]
data: mnist
arch: mlp
width: 64
epsilon: 1
epochs: 3
methods:
  none: {}
  zeros 7: {pad: 7}
  zeros 14: {pad: 14}
  noise 7: {pad: 7, pad_with: noise}
  noise 14: {pad: 14, pad_with: noise}
seeds: 3
seed: 0
audits: attack
radius: 0.02
attack_rows: 1000
accuracy_only: true
