"""Pre-training: `config` defines recipes, `job` resolves one for its data, and `tasks` implements the objectives."""
