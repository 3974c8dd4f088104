"""`python -m worldmodel.config.reference` prints the page of all options."""

from worldmodel.config.describe.reference import options_page

if __name__ == "__main__":
    print(options_page(), end="")
