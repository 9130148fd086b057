"""Problems as users have them: in a model's config, or in a file of shapes with weights."""
