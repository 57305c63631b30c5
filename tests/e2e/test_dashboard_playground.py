"""The playground in Chromium."""

import json
import re

from playwright.sync_api import expect
from tokenizers import Tokenizer, models, pre_tokenizers

from chatplate.services.publishing import publish_template, publish_tools
from chatplate.services.versions import TEMPLATES
from tests.support.browser import PHONE, audit, box, copied_by, excuse, follow, press, sign_in, tab
from tests.support.records import write
from tests.support.warm_start import warm_start  # noqa: F401

TEMPLATE = "\n{% for m in messages %}<|{{ m.role }}|>\n{{ m.content }}</s>\n{% endfor %}"


def downloaded(page, name):
    with page.expect_download() as started:
        press(page, f"Download {name}")
    return started.value.suggested_filename, started.value.path().read_bytes().decode()


def test_the_playground_renders_as_one_types_and_is_shared_by_a_link(page, browser, site):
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
    with tab(browser, site.url) as friend:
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
    excuse(page, "429")


def test_findings_show_at_their_lines_with_an_example_and_a_fix(page):
    page.goto("/playground")
    box(page, "Template").fill(source := TEMPLATE.replace("m.content", "m.content + ''"))
    finding = page.locator(".finding", has_text="generation_prompt_ignored")
    expect(finding).to_be_visible()
    expect(page.locator("#fix .new").get_by_text("add_generation_prompt")).to_be_visible()
    audit(page)

    box(page, "Template").fill(source := "\n{{ strftime_now('%d %b %Y') }}" + source)
    dated = page.locator(".finding", has_text="date_in_prompt")
    dated.get_by_role("link", name="line 2").click()
    assert box(page, "Template").evaluate("box => box.value.slice(box.selectionStart)").startswith("{{ strftime")
    expect(page.locator(".lines > [title]", has_text="strftime_now")).to_have_count(1)
    box(page, "Conversation").fill("[]")
    dated.get_by_role("button", name="Show its example").click()
    expect(page.locator("#result pre")).to_contain_text("<|user|>")

    press(page, "Apply the fix")
    expect(finding).to_have_count(0)
    press(page, "Undo the load")
    expect(box(page, "Template")).to_have_value(source)


def test_a_template_is_rendered_with_its_own_tokens_and_downloaded_in_each_form(page, site):
    publish_template(site.registry.store, "crlf", crlf := TEMPLATE.replace("\n", "\r\n"), "test")
    write(site.registry, TEMPLATES.set_yanked, "crlf@1", "test", yanked=True, reason="Its line ends.")
    page.goto("/playground?template=crlf@1")
    expect(page.locator("#result")).to_contain_text("crlf@1 is yanked")
    expect(page.locator("#findings")).to_contain_text("crlf_line_endings")
    assert downloaded(page, "The template") == ("chat_template.jinja", crlf)

    page.get_by_label("Load a template").select_option(label="llama-3@1")
    expect(page.locator("#result pre")).to_have_text(re.compile(r"^<\|begin_of_text\|><\|start_header_id"))
    assert "endgeneration" in downloaded(page, "Its training form")[1]
    name, text = downloaded(page, "A Modelfile")
    assert (name, "TEMPLATE" in text, "<|eot_id|>" in text) == ("Modelfile", True, True)

    box(page, "Template").fill("{{ bos_token }}{{ messages[0].content }}")
    expect(page.locator("#result")).to_contain_text("<s> is a stand-in")
    box(page, "Template").fill("{% if %}")
    press(page, "Download Its training form")
    expect(page.get_by_role("alert")).to_contain_text("line 1")
    excuse(page, "422")


def test_a_hub_model_gives_its_template_its_tokens_and_the_loss_mask(page, hub):
    tokenizer = Tokenizer(models.WordLevel({"?": 0, "Hi": 1, "Hello": 2}, "?"))
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    source = "{{ bos_token }}{% for m in messages %}<u>{{ m.role }} {{ m.content }}{{ eos_token }}{% endfor %}"
    source += "{% if add_generation_prompt %}<u>assistant {% endif %}"
    config = {"bos_token": "[BEGIN]", "eos_token": "[END]", "chat_template": source}
    files = {"tokenizer.json": tokenizer.to_str().encode(), "tokenizer_config.json": json.dumps(config).encode()}
    public, private = hub.add(files), hub.add(files, private=True)
    page.goto("/playground")
    model = box(page, "Load a Hub model's template")
    model.fill(private.id)
    model.press("Enter")
    expect(page.get_by_role("alert")).to_contain_text("The Hub has no public model")
    excuse(page, "422")

    model.fill(f"https://huggingface.co/{public.id}")
    press(page, "Load")
    expect(box(page, "Template")).to_have_value(source)
    chat = [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Hello"}]
    box(page, "Conversation").fill(json.dumps(chat))
    expect(page.locator("#result pre")).to_contain_text("[BEGIN]<u>user Hi[END]")
    page.get_by_role("switch", name="Tokens and loss mask").check()
    press(page, "Load its training form")
    expect(page.locator(".in-loss")).to_have_text(["Hello2", "[END]4"])
    audit(page)


def test_tools_come_with_a_template_that_writes_them(page, site):
    publish_tools(site.registry.store, "net", [{"name": "ping_a_host"}], "test")
    page.goto("/tools/net")
    follow(page, "Open in the playground")
    expect(page.locator("#result pre")).to_contain_text("ping_a_host")
    expect(page.locator("#findings .pill.bad")).to_have_count(0)
    page.goto("/playground")
    page.get_by_label("Load a tool set").select_option(label="net@1")
    expect(page.locator("#result pre")).to_contain_text("ping_a_host")
    box(page, "Template").fill(TEMPLATE)
    press(page, "Load one that does")
    expect(page.locator("#result pre")).to_contain_text("ping_a_host")


def test_the_playground_loses_nothing_that_was_typed(page, site):
    page.goto("/playground")
    box(page, "Template").fill("before a reload")
    page.reload()
    expect(page.locator("#result pre")).to_have_text("before a reload")

    box(page, "Template").fill("before a sign-in")
    follow(page, "Sign in")
    sign_in(page, site.token)
    expect(page.locator("#result pre")).to_have_text("before a sign-in")

    page.get_by_label("Load a template").select_option(label="gemma@1")
    expect(page.locator("#result pre")).to_contain_text("<bos>")
    page.go_back()
    expect(page.locator("#result pre")).to_have_text("before a sign-in")

    page.context.clear_cookies()
    box(page, "Template").fill("after its end")
    expect(page.locator("#result pre")).to_have_text("after its end")
    excuse(page, "403")

    page.set_viewport_size(PHONE)
    box(page, "Tools").click()  # unlike filling, this waits for the new layout and scrolls there
    box(page, "Tools").fill("[")
    expect(page.locator("#tools-notice")).to_be_in_viewport()
