# A private linear head on a public ResNet-18. Needs the backbones extra.
# dpaudit train --config sample_configs/cifar-backbone.yaml [--data FOLDER]
data: cifar10
backbone: timm/resnet18.a1_in1k
backbone_size: 160
epsilon: 2
