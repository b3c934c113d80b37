# Ranks the remedies that suit any data, all at one ε. Point it at yours:
# dpaudit sweep sample_configs/remedies.yaml --data adult.csv --label Salary --group sex --epsilon 1
#
# Every method gets the default learning rate, so that none is favoured. Before you trust a small
# difference, add a grid such as `grid: {lr: [0.01, 0.03, 0.1]}`.
epsilon: 3
methods:
  DP-SGD: {}
  balance: {balance: true}
  averaging: {average: 0.99}
  automatic: {clipping: automatic}
  global-adapt: {clipping: global-adapt}
  freezing: {freeze: 0.5}
  # For images, add:
  # augmentation: {augment: 4}
  # backbone: {backbone: timm/resnet18.a1_in1k}
seeds: 3
audits: [twin, attack]
attack_rows: 1000
accuracy_only: true
