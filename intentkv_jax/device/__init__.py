"""The compiled programs of a step, and the runner that feeds them. Programs are pure functions over pytrees."""
