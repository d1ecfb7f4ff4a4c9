# The motion paper for a CPU: MIST from tags alone, on the default recipe's cached DINOv2 features.
# The backbone is frozen, so the Siamese loss trains a neck that the detector shares.
base: motion_wsod
features:
  backbone: vit_small_patch14_reg4_dinov2.lvd142m
  conv_stride: 16
  long_side: 448
proposals:
  method: grouping
  count: 120
detector:
  region_features: contrast
  width: 32
  fine_tune: false
  scales: []
mist:
  # New layers must learn the tags before the refinement heads have anything to follow.
  tag_weight: 10
  relative_scores: true
  proposals: 120
  pool: 4
  hidden: 128
  pretrained: false
  dropout: 0
motion:
  frames_per_clip: 4
  max_photos: 600
  hallucinator_steps: 300
training:
  steps: 500
  max_epochs: 6
  optimiser: adamw
  learning_rate: 0.004
  weight_decay: 0.05
  warm_up: 0.05
  clip_norm: 5
