# Pre-training as the public features rotate away from the private ones.
# dpaudit compare-pretrain --config sample_configs/paper/pretrain-synthetic.yaml
epsilon: 3
shift: [0, 30, 60, 90, 135, 180]
seed: 0
