"""What a run shows of itself: status.json and report.html."""
