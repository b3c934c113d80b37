# MNIST with 9% of the training 8s, the setting of Esipova et al. (2023).
# dpaudit audit --config sample_configs/mnist-unbalanced.yaml [--data FOLDER]
data: mnist
thin: {8: 0.09}
epsilon: 5.9
delta: 1e-6
arch: scatter-linear
clipping: global-adapt
batch_size: 4096
epochs: 25
clip: 1
lr: 1.8
momentum: 0.9
average: 0.99
