"""`gradscope memory`: runs the trials, proposes patches that fit what was measured, and keeps those that help."""
