"""The dashboard in Chromium, against one running service and the stand-in Hub."""

import json
import os
import re

import pytest
from playwright.sync_api import expect

from tests.support.browser import audit, chromium, tab
from tests.support.hub import BOT_TOKEN, StandInHub
from tests.support.servers import Service

PATIENCE_MS = 180_000
TEMPLATE = "\n{% for m in messages %}<|{{ m.role }}|>\n{{ m.content }}</s>\n{% endfor %}"


@pytest.fixture(scope="module")
def browser():
    expect.set_options(timeout=30_000)
    with chromium() as browser:
        yield browser


@pytest.fixture(scope="module")
def stand_in():
    hub = StandInHub()
    yield hub
    hub.close()


@pytest.fixture(scope="module")
def service(browser, stand_in, tmp_path_factory):
    folder = tmp_path_factory.mktemp("dashboard")
    settings = {name: "" for name in os.environ if name.startswith("CHATPLATE_") and name != "CHATPLATE_HOME"}
    settings |= {"HF_ENDPOINT": stand_in.url, "HF_TOKEN": BOT_TOKEN, "HF_HOME": str(folder / "hf")}
    settings |= {"HF_HUB_CACHE": str(folder / "cache"), "HF_HUB_DISABLE_TELEMETRY": "1", "HF_HUB_DISABLE_XET": "1"}
    with Service(folder, **settings | {"CHATPLATE_BOT_MODE": "approve"}) as service:
        yield service
        assert "Traceback" not in service.log()
        assert service.token not in service.log().partition("Ctrl-C")[2]


@pytest.fixture
def page(browser, service):
    with tab(browser, service.url) as page:
        yield page


@pytest.fixture
def admin(page, service):
    page.goto("/sign-in")
    page.keyboard.insert_text(service.token)
    page.keyboard.press("Enter")
    expect(page.get_by_role("button", name="Sign out")).to_be_visible()
    return page


def thin_out(page, selector):
    """An audit takes time for each element, so of many that are alike, two at each end stay."""
    page.eval_on_selector_all(selector, "alike => alike.slice(2, -2).forEach((one) => one.remove())")


def press(page, name):
    page.get_by_role("button", name=name, exact=True).click()


def copied_by(page, name):
    press(page, name)
    expect(page.locator("#announcements")).to_have_text("Copied")
    return page.evaluate("navigator.clipboard.readText()")


def follow(page, name):
    page.get_by_role("link", name=name, exact=True).first.click()
    page.wait_for_load_state()


def box(page, name):
    return page.get_by_role("textbox", name=name, exact=True)


def test_a_pasted_address_is_verified_and_its_approved_pull_request_reaches_the_hub(
    admin, browser, service, stand_in, tiny_chatml
):
    page, repo = admin, stand_in.add(tiny_chatml)
    box(page, "Model id or Hub address").fill(f"https://huggingface.co/{repo.id}/tree/main")
    page.keyboard.press("Enter")
    expect(page.get_by_role("progressbar")).to_be_visible()
    expect(page.get_by_role("region", name="Verdict")).to_contain_text("the chatml format", timeout=PATIENCE_MS)
    expect(page.locator(".chart .leader")).to_contain_text("chatml")
    expect(page.locator(".reading .chip")).to_have_text(["winner", "runner-up"])
    expect(page.locator(".reading").first.locator(".surprise-0").first).to_be_visible()
    expect(page.get_by_text("Without ToolDec")).to_have_count(3)
    assert copied_by(page, "Copy the template") == service.api.get(f"/models/{repo.id}/template/raw").text
    thin_out(page, "#evidence tbody tr")
    audit(page)

    follow(page, "Pending")
    audit(page)
    added = page.locator(".patch .added").all_text_contents()
    description = page.locator("#description pre").text_content()
    press(page, "Pause the bot")
    expect(page.get_by_text("It is paused")).to_be_visible()
    press(page, "Resume the bot")
    assert stand_in.writes() == []
    press(page, "Approve and send")
    expect(page.get_by_role("link", name="Open #1 on the Hub")).to_be_visible(timeout=PATIENCE_MS)
    [sent] = repo.pull_requests
    assert sent.description.strip() == description.strip()
    template = sent.changed["chat_template.jinja"].decode().splitlines()
    assert added[: len(template)] == [f"+{line}" for line in template]
    for path in ("/", "/models", "/pull-requests", "/verifications"):
        page.goto(path)
        expect(page.get_by_role("link", name=repo.id).first).to_be_visible()
        audit(page)

    with tab(browser, service.url) as owner:
        owner.goto(f"/models/{repo.id}?revision={repo.head}")
        expect(owner.get_by_role("region", name="Verdict")).to_contain_text("Verified")
        assert owner.get_by_role("img", name="The badge").evaluate("image => image.decode().then(() => image.width)")


def test_a_failed_verification_says_why_and_what_to_do(admin):
    admin.goto("/verifications/new")
    audit(admin)
    box(admin, "Model").fill("owner/missing")
    press(admin, "Start the verification")
    expect(admin.get_by_role("button", name="Try again")).to_be_visible(timeout=PATIENCE_MS)
    expect(admin.locator("#progress")).to_contain_text("owner/missing")
    audit(admin)


def test_versions_are_published_with_their_own_line_ends_and_compared(admin, service):
    page = admin
    page.goto("/templates")
    follow(page, "Publish a template")
    box(page, "Name").fill("mine")
    box(page, "Source").fill(TEMPLATE)
    audit(page)
    press(page, "Publish")
    expect(page.get_by_text("mine@1 is published")).to_be_visible()
    assert service.api.get("/templates/mine/versions/1/raw").text == TEMPLATE
    expect(page.locator("#findings")).to_contain_text("generation_prompt_ignored")
    audit(page)

    follow(page, "New version")
    press(page, "Publish")
    expect(page.get_by_text("Nothing new was published")).to_be_visible()
    follow(page, "New version")
    box(page, "Source").fill(TEMPLATE.replace("</s>", "<|end|>"))
    press(page, "Publish")
    follow(page, "Compare with v1")
    expect(page.locator("#source .changed")).to_have_text(["</s>", "<|end|>"])
    expect(page.locator("#prompts .new .changed").first).to_have_text("<|end|>")
    thin_out(page, "#prompts > details")
    audit(page)

    tool = {"name": "ping", "parameters": {"type": "object", "properties": {"host": {"type": "string"}}}}
    service.post("/tools/net/versions", tools=[tool])
    page.goto("/tools/net")
    audit(page)
    follow(page, "New version")
    tool["parameters"]["required"] = ["host"]
    box(page, "Source").fill(json.dumps([tool]))
    press(page, "Publish")
    follow(page, "Compare with v1")
    expect(page.get_by_text("Some calls that were valid no longer are")).to_be_visible()
    audit(page)


def test_the_playground_renders_as_one_types_and_is_shared_by_a_link(page, browser, service):
    page.goto("/playground")
    prompt = page.locator("#result pre")
    box(page, "Template").fill(TEMPLATE)
    box(page, "Conversation").fill('[{"role": "user", "content": "<img src=x> é"}]')
    expect(prompt).to_have_js_property("textContent", "\n<|user|>\n<img src=x> é</s>\n")
    expect(prompt.locator(".control")).to_have_text(["<|user|>", "</s>"])

    box(page, "Template").press("Control+End")
    box(page, "Template").press_sequentially("\n{% if %}")
    expect(page.locator(".faulty")).to_have_text("{% if %}")
    follow(page, "Template, line 5")
    assert box(page, "Template").evaluate("box => box.selectionStart") == len(TEMPLATE) + 1
    audit(page)

    page.get_by_label("Load a template").select_option(label="chatml@1")
    expect(prompt).to_have_text(re.compile(r"assistant\s$"))
    page.get_by_role("switch", name="Prefill").check()
    expect(page.get_by_role("switch", name="Generation prompt")).not_to_be_checked()
    expect(prompt).to_have_text(re.compile("é$"))
    page.get_by_role("switch", name="Compare").check()
    expect(page.locator("#result")).to_contain_text("Both templates write exactly this prompt")
    box(page, "Second template").fill(TEMPLATE)
    expect(page.locator("#result")).to_contain_text("The two prompts differ")
    audit(page)

    link = copied_by(page, "Copy a link to this")
    with tab(browser, service.url) as friend:
        friend.goto(link)
        expect(friend.locator("#result")).to_have_text(page.locator("#result").text_content())
        expect(box(friend, "Second template")).to_have_value(TEMPLATE)
        friend.goto(link[:-20])
        expect(friend.get_by_role("alert")).to_contain_text("This link is damaged")


def test_a_slow_answer_never_shows_over_what_was_typed_since(page):
    page.goto("/playground")
    held = []
    page.route("**/playground/result", lambda route: held.append(route))

    def next_request():
        while not held:
            page.wait_for_timeout(20)
        return held.pop()

    box(page, "Template").fill("older")
    slow = next_request()
    box(page, "Template").fill("newer")
    slow.continue_()
    latest = next_request()
    assert "older" not in page.locator("#result").text_content()
    latest.continue_()
    expect(page.locator("#result pre")).to_have_text("newer")


def test_the_playground_waits_out_the_rate_limit(page):
    page.goto("/playground")
    refusal = {"status": 429, "headers": {"Retry-After": "1"}, "body": '<p class="lead">Too many.</p>'}
    page.route("**/playground/result", lambda route: route.fulfill(**refusal))
    box(page, "Template").fill("later")
    expect(page.get_by_role("alert")).to_contain_text("Too many.")
    page.unroute("**/playground/result")
    expect(page.locator("#result pre")).to_have_text("later")
    expect(page.get_by_role("alert")).to_be_hidden()
    page.complaints[:] = [one for one in page.complaints if "429" not in one]


def test_a_stranger_is_told_what_to_do_and_can_use_the_keyboard_alone(page):
    page.goto("/")
    for key in ("Tab", "Enter", "Tab"):  # by the link that skips the header
        page.keyboard.press(key)
    page.keyboard.type("some/model\n")
    expect(page.locator("pre")).to_have_text("chatplate infer some/model")
    audit(page)
    for path in ("/sign-in", "/templates?q=chatml", "/tools", "/models/no/such/page"):
        page.goto(path)
        audit(page)
    assert "404" in page.complaints.pop()


def test_the_admin_s_other_pages_are_accessible(admin):
    admin.goto("/pull-requests/opt-outs")
    box(admin, "Owner, or owner/name").fill("Quiet-Lab")
    press(admin, "Opt out")
    expect(admin.get_by_role("button", name="Opt in quiet-lab")).to_be_visible()
    audit(admin)
    admin.goto("/api/v1/docs")
    thin_out(admin, ".table")
    audit(admin)
