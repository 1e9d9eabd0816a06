"""The planner: sites, their first guesses, the cost model and the search. It affects only speed."""
