"""Who benefits, and whom to treat: conditional effects and policies."""
