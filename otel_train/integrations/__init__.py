"""Adapters that record a framework's training through `Run`. Import the one you need: none is loaded here."""
