"""The half of a worker that runs the model: sequences, the scheduler and the step loop."""
