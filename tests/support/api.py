LOOKUP = "/api/v1/models/owner/model/template"


def problem(response):
    assert response.mimetype == "application/problem+json"
    assert response.json["detail"]
    return response.status_code, response.json["code"]
