"""The operator's view."""

import re

from playwright.sync_api import expect

from bonsaiq.queue.connection import connect
from bonsaiq.queue.offers import offer
from tests.api.served import served
from tests.browser.stage import Stage, hold
from tests.support.fake_worker import version_of


def rows(user, card):
    return user.page.locator(f"#{card} tbody tr")


def test_every_waiting_tenant_is_listed_and_an_admin_cancels(visit, stage):
    stage.script = [hold()]
    stage.worker.stepper.gate.clear()
    jobs = {f"t{number:02}": stage.job(f"t{number:02}") for number in range(15)}
    user = visit(f"{stage.url}/#fleet", within=stage.url)
    expect(rows(user, "jobs")).to_have_count(15)
    expect(rows(user, "tenants").filter(has_text="Cancel all")).to_have_count(15)

    user.page.on("dialog", lambda question: question.accept())
    rows(user, "jobs").filter(has_text="t14").get_by_role("button").click()
    rows(user, "tenants").filter(has_text="t13").get_by_role("button").click()
    expect(rows(user, "jobs")).to_have_count(13)
    for tenant in ("t13", "t14"):
        stage.api.await_status(jobs[tenant], "canceled", {"X-Tenant": tenant})


def test_parked_jobs_idle_models_rates_and_usage(visit, picture):
    with Stage() as stage, connect(stage.redis.url) as redis:
        stage.api.await_status(stage.job("ann"), "finished", {"X-Tenant": "ann"})
        stage.script = [hold()]
        stage.api.await_status(stage.job("ann", priority="background"), "running", {"X-Tenant": "ann"})
        stage.job("bob")
        user = visit(f"{stage.url}/#fleet", within=stage.url, viewport={"width": 1280, "height": 1800})
        expect(rows(user, "jobs")).to_contain_text(["annparkedsapling (background)", "bobrunningsapling"])
        expect(rows(user, "queues")).to_have_text(["saplingbackground010", "saplinginteractive100"])
        expect(user.button("Cancel all")).to_have_count(2)
        expect(rows(user, "workers")).to_contain_text("1 of 1 · 1 parked")
        expect(user.page.locator("#completion_tokens .figure")).to_have_text(re.compile(r"^[1-9]"))
        expect(user.page.locator("#usage rect title").filter(has_text="ann, ")).to_have_count(1)

        for name, state in {"fir": "idle", "yew": "loading"}.items():
            card = served().card.model_copy(update={"name": name})
            offer(redis, version_of(card), card.pack(), state)
            expect(rows(user, "models").filter(has_text=name)).to_have_text(f"{name}{state}0")
        picture(user.page, "fleet")
        user.new_chat()
        expect(user.page.locator("#model option").filter(has_text="fir")).to_have_text("fir (idle)")
        user.page.close()
