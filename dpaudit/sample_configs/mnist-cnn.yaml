# The MNIST CNN of Tramèr and Boneh (2021), at their noise and steps. Published accuracy: 98.1%.
# dpaudit train --config sample_configs/mnist-cnn.yaml [--data FOLDER]
data: mnist
arch: cnn
sigma: 1.23
steps: 4680
batch_size: 512
clip: 0.1
lr: 0.5
momentum: 0.9
delta: 1e-5
average: 0.99
