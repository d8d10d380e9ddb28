"""Finding things on the dashboard's pages."""


def button(page, name):
    return page.get_by_role("button", name=name, exact=True)


def card(page, title):
    return page.locator(".card", has=page.get_by_role("heading", name=title, exact=True))


def status(page):
    return page.locator(".heading .status").first


def points(page):
    return int(page.locator(".figure").first.get_attribute("data-points") or 0)


def fits(page):
    return page.evaluate("document.documentElement.scrollWidth <= innerWidth")


def saved(page, act):
    with page.expect_download() as download:
        act()
    return download.value.path()
