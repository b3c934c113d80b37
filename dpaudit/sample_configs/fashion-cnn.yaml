# The Fashion-MNIST CNN of Tramèr and Boneh (2021), at their noise and steps. Published accuracy: 86.0%.
# dpaudit train --config sample_configs/fashion-cnn.yaml [--data FOLDER]
data: fashion-mnist
arch: cnn
sigma: 2.15
steps: 1160
batch_size: 2048
clip: 0.1
lr: 4
momentum: 0.9
delta: 1e-5
average: 0.99
