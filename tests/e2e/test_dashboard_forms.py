"""Publishing, tags and yanks, and pages that follow a job or a proposal. In Chromium."""

import json
import re
from datetime import timedelta

from playwright.sync_api import expect

from chatplate.db.models import Job, Proposal, now
from chatplate.services import jobs
from chatplate.services.publishing import publish_template, publish_tools
from chatplate.services.versions import TEMPLATES
from tests.support.browser import PHONE, audit, box, excuse, follow, press, sign_in
from tests.support.records import all_proposals, record, run
from tests.support.warm_start import warm_start  # noqa: F401


def published(site, reference):
    with site.registry.store.read() as session:
        return TEMPLATES.get(session, reference).source


def change(site, table, key, **values):
    with site.registry.store.write() as session:
        for name, value in values.items():
            setattr(session.get(table, key), name, value)


def hurry(page):
    """Pages poll at once, so that no test waits for them."""
    page.add_init_script("const wait = setTimeout; setTimeout = (then, ms) => wait(then, Math.min(ms, 100))")


def test_a_version_is_tagged_compared_yanked_and_restored(admin, site):
    page = admin
    for number in (1, 2):
        publish_template(site.registry.store, "mine", f"{number}{{{{ messages }}}}", "test")
    page.goto("/templates/mine?version=1")
    box(page, "Tag").fill("stable")
    press(page, "Tag this version")
    expect(page.locator("h1")).to_have_text("mine@1 stable")
    audit(page)
    page.goto("/templates?tag=stable")
    expect(page.locator("tbody tr")).to_have_text([re.compile(r"mine\s+v1 stable")])
    page.goto("/templates/mine/compare?old=stable&new=latest")
    expect(page.locator("h1")).to_have_text("mine@1 stable to mine@2")

    page.goto("/templates/mine?version=1")
    page.get_by_text("Yank…").click()
    box(page, "Reason").fill("It drops turns.")
    press(page, "Yank this version")
    expect(page.locator("h1")).to_have_text("mine@1 Yanked")
    page.goto("/templates/mine/compare")
    expect(page.get_by_text("It drops turns.")).to_be_visible()
    page.goto("/templates/mine?version=1")
    press(page, "Restore this version")
    box(page, "Tag").fill("beta")
    press(page, "Tag this version")
    press(page, "Remove the tag beta")
    expect(page.locator("h1")).not_to_contain_text(re.compile("beta|Yanked"))

    page.goto("/templates")
    page.get_by_role("searchbox").fill("Llama 3.1")
    page.keyboard.press("Enter")
    expect(page.locator("td.name").first).to_have_text("llama-3")


def test_a_draft_outlasts_back_a_reload_and_the_end_of_a_sign_in(admin, site):
    page = admin
    page.goto("/publish/templates")
    box(page, "Name").fill("mine")
    box(page, "Source").fill(source := "{{ messages }}\nkept")
    follow(page, "Queue")
    page.go_back()
    expect(box(page, "Source")).to_have_value(source)
    page.reload()
    expect(box(page, "Source")).to_have_value(source)

    page.context.clear_cookies()
    press(page, "Publish")
    expect(page.get_by_role("alert")).to_contain_text("your sign-in has ended")
    expect(box(page, "Source")).to_have_value(source)
    follow(page, "Sign in again")
    sign_in(page, site.token)
    expect(box(page, "Name")).to_have_value("mine")
    page.get_by_role("button", name="Publish").dblclick()
    expect(page.get_by_text("mine@1 is published")).to_be_visible()
    assert published(site, "mine") == source
    page.wait_for_load_state()  # the text shows before the script that drops the draft has run
    page.goto("/publish/templates")
    expect(box(page, "Source")).to_have_value("")
    excuse(page, "401")


def test_an_upload_keeps_its_bytes_through_a_refusal_and_loses_only_its_bom(admin, site):
    page = admin
    page.goto("/publish/templates")
    box(page, "Name").fill("not a name")
    page.locator("#file").set_input_files({"name": "t", "mimeType": "text/plain", "buffer": b"\xef\xbb\xbfa\r\nb\n"})
    expect(box(page, "Source")).to_have_value("a\nb\n")
    press(page, "Publish")
    expect(page.get_by_role("alert")).to_be_visible()
    box(page, "Name").fill("mine")
    press(page, "Publish")
    expect(page.get_by_text("mine@1 is published")).to_be_visible()
    assert published(site, "mine") == "a\r\nb\n"
    excuse(page, "422")


def test_a_schema_error_is_said_plainly_at_its_line_and_stays_in_view_on_a_phone(admin):
    page = admin
    page.set_viewport_size(PHONE)
    page.goto("/publish/tools")
    properties = {f"p{number}": {"type": "str" if number == 30 else "string"} for number in range(40)}
    box(page, "Name").fill("net")
    box(page, "Source").fill(json.dumps([{"name": "ping", "parameters": {"properties": properties}}], indent=2))
    press(page, "Publish")
    expect(page.locator(".faulty")).to_have_text('"type": "str"')
    expect(box(page, "Source")).to_be_focused()
    expect(page.locator(".faulty")).to_be_in_viewport()
    expect(page.get_by_role("alert")).to_be_in_viewport(ratio=1)
    expect(page.get_by_role("alert")).to_contain_text(re.compile("^Line 97: [^[]*$"))
    audit(page)
    excuse(page, "422")


def test_a_job_is_followed_through_a_cancel_a_retry_a_wait_and_an_outage(admin, site):
    page = admin
    hurry(page)
    publish_tools(site.registry.store, "net", [{"name": "ping"}], "test")
    job = jobs.submit(site.registry, "owner/model", template="gemma", tools="net", base="owner/base", revision="v2")
    page.goto(f"/verifications/{job.id}")
    page.get_by_role("button", name="Cancel").dblclick()
    expect(page.locator("#progress .pill")).to_have_text("Cancelled")
    follow(page, "Change the request")
    asked = [one.input_value() for one in page.locator("main").get_by_role("textbox").all()]
    assert asked == ["owner/model", "v2", "owner/base", "gemma@1", "net@1"]
    box(page, "Revision").fill("no such")
    press(page, "Start the verification")
    expect(page.get_by_role("alert")).to_contain_text("a branch, a tag or a commit")
    expect(box(page, "Revision")).to_be_focused()

    page.goto(f"/verifications/{job.id}")
    jobs.retry(site.registry, job.id, "test")
    expect(page.locator("#progress .pill")).to_have_text("Queued")
    due = now() + timedelta(hours=1)
    change(site, Job, job.id, error="The Hub answered 503.", error_code="unavailable", failures=1, due_at=due)
    expect(page.locator("#progress")).to_contain_text(re.compile(f"The Hub answered 503.*{due:%H:%M:%S} UTC", re.S))

    page.context.set_offline(True)
    expect(page.get_by_role("alert")).to_contain_text("The server does not answer")
    page.context.set_offline(False)
    expect(page.get_by_role("alert")).to_be_hidden()
    press(page, "Try now")
    expect(page.locator("#progress")).to_contain_text("Waiting for a worker")
    excuse(page, "Failed to load resource")


def test_the_queue_keeps_failed_and_cancelled_jobs_apart_and_the_home_page_keeps_a_failed_example(page, site, hub):
    jobs.cancel(site.registry, jobs.submit(site.registry, "Owner/Cancelled", known_public=True).id, "test")
    run(site.registry, jobs.submit(site.registry, "Owner/Missing", known_public=True))
    for path, names in {
        "/": ["Owner/Missing", "Owner/Cancelled"],
        "/verifications?state=failed": ["Owner/Missing"],
        "/verifications?state=cancelled&q=owner/CANCELLED": ["Owner/Cancelled"],
    }.items():
        page.goto(path)
        expect(page.locator("td.name")).to_have_text(names)


def test_a_proposal_is_followed_and_a_changed_one_must_be_read_before_its_approval(admin, site):
    page = admin
    hurry(page)
    record(site.registry)
    page.goto("/pull-requests/1")
    record(site.registry, commit="b" * 40)
    expect(page.get_by_role("region", name="State")).to_contain_text("b" * 12)
    press(page, "Approve and send")
    assert all_proposals(site.registry)[0].state == "pending"
    page.get_by_role("checkbox", name="I have read the change").check()
    page.get_by_role("button", name="Approve and send").dblclick()
    expect(page.locator(".verdict .word")).to_have_text("Approved")

    due = now() + timedelta(minutes=5)
    change(site, Proposal, 1, state="sending", hub_error="The Hub answered 500.", sent_at=now(), attempts=1, due_at=due)
    state = page.get_by_role("region", name="State")
    expect(state).to_contain_text(re.compile(f"looking.*The Hub answered 500.*{due:%H:%M:%S} UTC.*until", re.S))
    expect(state).not_to_contain_text(re.compile("sending", re.I))
    audit(page)
    press(page, "Look now")
    expect(state).not_to_contain_text(f"{due:%H:%M:%S}")
    assert all_proposals(site.registry)[0].due_at < due


def test_a_verdict_says_what_decided_what_would_settle_it_and_is_verified_again_as_it_was_asked(admin, site):
    page = admin
    tools = {"tools_verdict": "not_trained", "tools_confidence": 0.9, "tools_reasons": ["It wrote no call."]}
    fields = {"verdict": "inconclusive", "confidence": 0.6, "reasons": ["Unsure.", "The header."], **tools}
    record(site.registry, asked={"ignore_template": True}, **fields)
    page.goto("/models/owner/model?revision=aaaaaaa")
    expect(page.get_by_role("region", name="Verdict")).to_contain_text(re.compile("60%.*Not trained", re.S))
    expect(page.locator("#evidence")).to_contain_text(re.compile("What decided.*The header", re.S))
    expect(page.locator("#settle")).to_contain_text("Its base model")
    expect(page.locator("#tool-calls")).to_contain_text("It wrote no call.")
    audit(page)
    follow(page, "Verify again")
    expect(page.get_by_role("checkbox")).to_be_checked()
