"""Private: the ranks of a job, their collectives, and how they fail together."""
