"""The samplers that users construct: checked settings, from which a loader makes its plan."""
