"""The dashboard in Chromium, against one running service and the stand-in Hub."""

import json
import os

import pytest
from playwright.sync_api import expect

from tests.support.browser import audit, box, copied_by, follow, press, tab, thin_out
from tests.support.hub import BOT_TOKEN, StandInHub
from tests.support.servers import Service

JOB_TIMEOUT_MS = 180_000
TEMPLATE = "\n{% for m in messages %}<|{{ m.role }}|>\n{{ m.content }}</s>\n{% endfor %}"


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
def site(service):
    return service


def test_a_pasted_address_is_verified_and_its_approved_pull_request_reaches_the_hub(
    admin, browser, service, stand_in, tiny_chatml
):
    page, repo = admin, stand_in.add(tiny_chatml)
    box(page, "Model id or Hub address").fill(f"https://huggingface.co/{repo.id}/tree/main")
    page.keyboard.press("Enter")
    expect(page.get_by_role("progressbar")).to_be_visible()
    expect(page.get_by_role("region", name="Verdict")).to_contain_text("the chatml format", timeout=JOB_TIMEOUT_MS)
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
    expect(page.get_by_role("link", name="Open #1 on the Hub")).to_be_visible(timeout=JOB_TIMEOUT_MS)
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
    expect(admin.get_by_role("button", name="Try again")).to_be_visible(timeout=JOB_TIMEOUT_MS)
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
