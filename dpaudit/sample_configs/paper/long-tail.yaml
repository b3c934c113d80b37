# The cost of privacy by how typical a digit is, with the images that privacy broke.
# dpaudit audit --config sample_configs/paper/long-tail.yaml --report long-tail.html [--data FOLDER]
data: mnist
epsilon: 1
epochs: 5
seed: 0
skip: attack
show_images: 24
