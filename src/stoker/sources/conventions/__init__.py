"""Turns stored columns into what their writer's own reader gives, or into the types that a user asks for."""
