"""A `notify` command that posts each event to a chat's webhook, such as Slack's or Mattermost's.

notify = ["python", "webhook.py"]      # with WEBHOOK_URL in the environment or in .env
"""

import json
import os
import sys
import urllib.request

event = json.load(sys.stdin)
text = f"{event['instance']} on {event['host']}: {event['kind']}: {event['message']}"
if event.get("output"):
    text += f"\n```\n{event['output']}\n```"

body = json.dumps({"text": text}).encode()
headers = {"Content-Type": "application/json"}
urllib.request.urlopen(urllib.request.Request(os.environ["WEBHOOK_URL"], body, headers), timeout=20)
