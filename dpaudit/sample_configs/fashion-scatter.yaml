# The Fashion-MNIST scattering model of Tramèr and Boneh (2021), at their noise and steps. Published accuracy: 89.7%.
# dpaudit train --config sample_configs/fashion-scatter.yaml [--data FOLDER]
data: fashion-mnist
arch: scatter-linear
sigma: 4.05
steps: 280
batch_size: 8192
clip: 0.1
lr: 16
momentum: 0.9
delta: 1e-5
average: 0.99
