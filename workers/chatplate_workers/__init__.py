"""The part of Chatplate that runs models and writes to the Hub."""
