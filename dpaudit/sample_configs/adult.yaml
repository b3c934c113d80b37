# The UCI Adult table at ε = 1.
# dpaudit audit --config sample_configs/adult.yaml --data adult.csv
label: Salary
group: [sex, race]
drop: fnlwgt  # A survey weight, which says nothing about the person.
epsilon: 1
