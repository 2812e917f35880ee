"""Environment creation, and adapters that give every environment library one interface."""
