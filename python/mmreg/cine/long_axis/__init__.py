"""Long-axis views of the left ventricle: their selection, contours, tracking and measures."""
