# Track and Transfer for a CPU: every step of the paper, on the default recipe's cached DINOv2 features.
# Mining, tracking and matching take their default settings. docs/papers.md compares them with the published ones.
features:
  tiles: 1
voting:
  candidates: [0.15, 0.25, 0.4]
  validation_frames: 4
  modes: 1
candidates:
  enabled: false
detector:
  region_features: contrast
  width: null
  dense: false
  fine_tune: true
  nms: 0.3
  merge: false
mist:
  enabled: false
rcnn:
  enabled: true
motion:
  source: none
training:
  steps: 400
  batch_size: 8
  optimiser: adamw
  learning_rate: 0.001
