# A border of zeros or of noise around each photograph, clean and under attack.
# dpaudit sweep sample_configs/paper/padding-cifar.yaml [--data FOLDER]
data: cifar10
arch: mlp
width: 64
epsilon: 3
epochs: 5
methods:
  none: {}
  zeros 8: {pad: 8}
  zeros 16: {pad: 16}
  noise 8: {pad: 8, pad_with: noise}
  noise 16: {pad: 16, pad_with: noise}
seeds: 3
seed: 0
audits: attack
radius: 2/255
attack_rows: 1000
accuracy_only: true
