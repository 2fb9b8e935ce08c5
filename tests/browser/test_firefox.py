"""The main views in Firefox, which Playwright can drive only in a build of its own."""

import subprocess

from marionette_driver import By, Wait, errors
from marionette_driver.marionette import Marionette


def test_firefox_shows_each_kind_of_page(url, played, tmp_path):
    shown = {
        f"{url}#/?q=relativedelta": ("tr[data-id=solved]", "leap-day"),
        f"{url}#/rollout?id=odd-words&find=cafe": (".scroll mark", "café"),
        f"{url}#/rollout?id=solved&view=tokens": (".stretch .spelt", "I"),
        f"{url}#/compare?id=errand-billing&with=errand-nobody": (".parting ins", "nobody"),
        played["files"]: (".file ins", "min("),
        played["files"] + "&view=forks": (".values h3", "Turn 1 decided it"),
    }
    with subprocess.Popen(["firefox-esr", "--headless", "--marionette", "--profile", tmp_path]) as firefox:
        try:
            browser = Marionette("127.0.0.1", port=2828)
            browser.start_session(timeout=120)
            wait = Wait(browser, 60, ignored_exceptions=[errors.NoSuchElementException, errors.StaleElementException])
            for link, (selector, text) in shown.items():
                browser.navigate(link)
                wait.until(lambda b, s=selector, t=text: t in b.find_element(By.CSS_SELECTOR, s).text, message=link)
            browser.delete_session()
        finally:
            firefox.terminate()
