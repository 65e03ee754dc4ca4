"""Result records, and the chart of them."""
