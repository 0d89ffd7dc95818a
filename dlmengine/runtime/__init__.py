"""Running rows through a model: the scheduler, its slots and its graphs."""
