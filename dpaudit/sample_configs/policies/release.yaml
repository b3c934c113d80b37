# A gate for a release. Each limit is an example: set your own.
# dpaudit audit model.pt --policy sample_configs/policies/release.yaml
max_epsilon: 3
max_delta: 1e-5
min_accuracy: 0.80
min_group_accuracy: 0.75
max_privacy_cost_gap: 0.10  # A cost rule trains three more runs, to measure their spread.
min_robust_accuracy: 0.50  # At the largest --radius.
