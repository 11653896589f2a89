"""Small reference models. Import the module that you need: each pulls in its own libraries."""
