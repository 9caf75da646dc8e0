from django.core.management import execute_from_command_line
from dotenv import load_dotenv

if __name__ == "__main__":
    load_dotenv()  # for use from a shell; aproc gives its processes these variables itself
    execute_from_command_line()
