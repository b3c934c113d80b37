# Fairness rules for a task with two classes. They need no model, so they also suit --predictions.
# dpaudit disparity model.pt --policy sample_configs/policies/fairness.yaml
max_group_gap: 0.15
max_demographic_parity_gap: 0.20
max_equalized_odds_gap: 0.20
