# A small GRU that forecasts every column of numbers one step ahead. Every key has its default.
