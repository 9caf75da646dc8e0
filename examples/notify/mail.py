"""A `notify` command that mails each event, through the host's own mail server or SMTP_HOST.

notify = ["python", "mail.py", "ops@example.com"]
"""

import json
import os
import smtplib
import sys
from email.message import EmailMessage

event = json.load(sys.stdin)

mail = EmailMessage()
mail["From"] = f"aproc@{event['host']}"
mail["To"] = sys.argv[1]
mail["Subject"] = f"{event['instance']}: {event['kind']} {event['group']}"
mail.set_content(f"{event['message']}\n\n{event.get('output', '')}")

with smtplib.SMTP(os.environ.get("SMTP_HOST", "localhost"), timeout=20) as server:
    server.send_message(mail)
