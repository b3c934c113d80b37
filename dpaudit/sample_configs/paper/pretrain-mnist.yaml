# Pre-training on a rotated public share of MNIST.
# dpaudit compare-pretrain --config sample_configs/paper/pretrain-mnist.yaml [--data FOLDER]
data: mnist
epsilon: 1
steps: 200
public_fraction: 0.1
shift: [0, 45, 90, 180]
seed: 0
