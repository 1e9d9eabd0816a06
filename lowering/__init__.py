"""The compiler behind Intent. Nothing here is public: users import only `intent`."""
