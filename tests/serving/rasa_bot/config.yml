# A model-written bot with a button, a retrieval intent and a form. kbgate replaces its NLU pipeline.
recipe: default.v1
assistant_id: kbgate-example
language: en
pipeline: []
policies:
  - name: RulePolicy
