"""Reading and checking COCO files, and drawing the demo's scenes."""
