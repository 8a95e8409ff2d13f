"""The round core: one implementation behind every face. It knows neither Flower nor torch."""
