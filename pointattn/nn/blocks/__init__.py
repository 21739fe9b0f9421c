"""The building blocks of the theses' networks. `pointattn.nn` exports them."""
