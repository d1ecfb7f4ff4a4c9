"""Detection metrics (CorLoc, VOC AP and COCO AP), comparison of results, and error analysis."""
